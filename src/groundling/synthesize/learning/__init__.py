"""The wake-sleep loop, which learns a library and a search prior from solved tasks."""
