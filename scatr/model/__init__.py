"""The model: backbones, decoders and track memory."""
