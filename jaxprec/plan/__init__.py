"""Reading the program that a run would compile. Nothing here changes or runs it."""
