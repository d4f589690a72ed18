from environments.catalog.entries import adapter_of, all_entries, family_of, find_entry
from environments.catalog.schema import Entry

__all__ = ["Entry", "adapter_of", "all_entries", "family_of", "find_entry"]
