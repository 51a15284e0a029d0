"""`MoE`, its experts, and what keeps PyTorch's tools right about experts that are split over ranks."""
