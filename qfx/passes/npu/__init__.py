"""What Ryzen AI's NPU needs beyond a target."""
