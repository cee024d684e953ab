from graphlib import TopologicalSorter

import grimp


def test_modules_have_no_import_cycle():
    """Imports inside functions count too. `static_order` raises `CycleError`, which names the modules."""
    graph = grimp.build_graph("groundling", exclude_type_checking_imports=True, cache_dir=None)
    dependencies = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert {*TopologicalSorter(dependencies).static_order()} == graph.modules
