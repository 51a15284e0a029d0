"""The `torch.library` operators that move rows, and the `Dispatcher` that makes their plans."""
