"""What the GPU engines share: the driver, device buffers and captured calls."""
