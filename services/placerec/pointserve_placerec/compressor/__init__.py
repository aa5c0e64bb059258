"""The learnt compressor, which encodes clouds to codes and decodes them."""
