"""What runs where PyTorch is: in the torch front end's environment or, for a live module, in the caller's.

None of the farm's dependencies is installed there, so these modules import only each other and `farm.errors`.
"""
