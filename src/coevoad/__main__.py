from coevoad.cli.app import main

main()
