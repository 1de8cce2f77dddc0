from jaxprec.cli import main

main(prog_name="jaxprec")
