from quantserve.cli.main import main

main()
