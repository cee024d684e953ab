"""The Agent: policies that follow natural-language missions in Gymnasium environments."""
