from psvit.cli import main

main()
