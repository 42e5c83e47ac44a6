"""Video retrieval with TCA: Temporal Context Aggregation (Shao, Wen, Zhao and Xue 2021)."""
