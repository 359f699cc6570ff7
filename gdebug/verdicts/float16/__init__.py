"""What a CPU hides of a float16 model, by computing in float32."""
