"""The options of [protocol], each as the rules that it adds. Tensors have replicates first."""
