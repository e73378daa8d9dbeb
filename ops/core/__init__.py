"""What all ops share: argument checks, autograd's conventions, precision, and a weight's arithmetic."""
