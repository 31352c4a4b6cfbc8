"""The pipeline that every build runs, and the builders of declared targets and of wheels."""
