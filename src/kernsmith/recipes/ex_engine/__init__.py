"""The builds of declared targets, which also know the layout of the EX engine's tree."""
