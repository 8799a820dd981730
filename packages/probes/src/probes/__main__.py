from probes.cli.app import main

main()
