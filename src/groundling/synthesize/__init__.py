"""The Synthesizer: program synthesis from input-output examples and descriptions."""
