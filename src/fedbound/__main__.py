from fedbound._cli import app

app(prog_name="fedbound")
