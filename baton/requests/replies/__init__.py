"""The one parser of a chat's reply. It decides which text is content, which is thoughts and which is a tool call.

The router runs it to build the assistant's message, and a worker runs it to learn whether a stop string stands in the
content. Start with `parser.py`. `forms.py` says how each family of models writes its calls and its thoughts.

Models make slips, such as a dropped or a doubled marker. The parser reads a slip where it can mean only one thing.
Any other text stays text, so that it never makes a call that the model did not mean.
"""
