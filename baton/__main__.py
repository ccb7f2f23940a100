from baton.deploy.cli.app import app

app(prog_name="baton")
