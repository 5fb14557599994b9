"""What is set or asked on this machine before TensorFlow starts."""
