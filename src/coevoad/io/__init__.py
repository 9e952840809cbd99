"""Files: decoding images and masks, discovery, atomic writes, the output manifest and the cache."""
