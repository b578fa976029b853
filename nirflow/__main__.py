from nirflow.cli import main

main()
