from gdebug.cli import main

main()
