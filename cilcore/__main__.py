from cilcore.cli import main

main()
