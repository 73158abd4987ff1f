"""The networks. A model is written for one device and does no file I/O."""
