"""What the step benchmark compares Twogear with. These modules run in environments of their own."""

REQUIREMENTS = (
    "pydantic-ai-slim[temporal,openai]==2.82.0",
    "temporalio==1.38.0",
    "openai==3.76.1",
    "langgraph==1.3.6",
    "langgraph-checkpoint-postgres==3.2.0",
    "psycopg[binary,pool]==3.3.11",
)
DBOS_REQUIREMENTS = ("dbos==3.9.0",)
