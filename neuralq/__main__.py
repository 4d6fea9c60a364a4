from neuralq.cli.app import app

app(prog_name="neuralq")
