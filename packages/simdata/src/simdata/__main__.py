from simdata.cli import main

main()
