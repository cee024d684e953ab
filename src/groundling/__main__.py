"""The command line's entry point: it sets up signal handling, standard output and library caches."""

import gc
import sys


def main() -> None:
    try:
        import signal

        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # no cleanup is needed yet
    except KeyboardInterrupt:
        sys.exit(130)
    # Imports allocate many objects and no garbage. At the default threshold, GC is a fifth of a short run.
    gc.set_threshold(100_000)
    from groundling.cli import main, standard_output
    from groundling.data.caches import redirect_library_caches
    from groundling.runtime.signals import TerminationHandler

    handler = TerminationHandler()
    try:
        with handler.allow_interrupt():
            standard_output.wrap_standard_output()
            redirect_library_caches()
            main.main()
    except SystemExit:
        # The error is reported. Destructors of half-written files, as in openpyxl, would add tracebacks.
        sys.unraisablehook = lambda _: None
        raise
    finally:
        # Libraries convert an interrupt into other exceptions, so check the handler, not the type.
        if handler.signal_number is not None:
            handler.exit(handler.signal_number)


if __name__ == "__main__":
    main()
