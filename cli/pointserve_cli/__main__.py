from pointserve_cli.main import main

main()
