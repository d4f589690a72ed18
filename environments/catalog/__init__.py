from environments.catalog.entries import Entry, adapter_of, all_entries, family_of, find_entry

__all__ = ["Entry", "adapter_of", "all_entries", "family_of", "find_entry"]
