"""Files, folders and pasted errors in; saved profiles and TensorBoard folders out."""
