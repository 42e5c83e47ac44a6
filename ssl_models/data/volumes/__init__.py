"""NIfTI files and DICOM series, whose slices are the samples."""
