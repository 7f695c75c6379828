"""`python -m docs` rewrites the parts of the manual that are generated from the code."""

from docs import reference, schema
from docs.blocks import fill

schema.FILE.write_text(schema.render())
for page, name, text in reference.blocks():
    fill(page, name, text)
