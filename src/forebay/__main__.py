from forebay.cli.app import main

main()
