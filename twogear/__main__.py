from twogear.cli.main import main

main()
