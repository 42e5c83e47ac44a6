"""The classes of a dense task, with their names, numbers and colours."""
