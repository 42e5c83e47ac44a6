"""VICReg (Bardes, Ponce and LeCun 2022): pretraining by variance, invariance and covariance."""
