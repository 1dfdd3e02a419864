"""The network of one stage: backbones, heads, losses, and the plug-ins that extend them."""
