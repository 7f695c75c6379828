from runsync._cli.main import main

main()
