"""DP-FedAvg with BLUR and LUS (Cheng, Wang, Zhang and Cheng, CVPR 2022), and its repairs."""
