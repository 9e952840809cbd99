"""Few-shot adaptation to one part: its memory bank, heads, image limits and thresholds."""
