from doraserve.cli.main import main

main()
