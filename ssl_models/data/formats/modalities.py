"""Which kinds of scan have values in a fixed unit. They are named by DICOM's codes."""

WITH_UNITS = ("CT", "PT", "RTDOSE")
"""Their values mean the same in every file, as Hounsfield units do."""

WITHOUT_UNITS = ("MR", "CR", "DX", "MG", "XA", "RF", "IO", "PX")
"""MRI and the kinds of X-ray image. Their values depend on the scanner, the exposure and the patient."""
