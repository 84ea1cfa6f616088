"""Several cards: which one a process gets, and how they exchange tensors."""
