"""Program representation: terms, domains, grammars, the interpreter and source export."""
