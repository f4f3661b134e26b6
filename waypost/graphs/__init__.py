"""What users define: Agent, Team and Workflow."""
