"""The process in which Harbor runs trials. Of Heldout's libraries, its Python has only pydantic and psutil."""
