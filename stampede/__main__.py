from stampede.service.cli import main

main()
