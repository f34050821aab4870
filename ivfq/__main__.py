from ivfq.cli import main

main()
